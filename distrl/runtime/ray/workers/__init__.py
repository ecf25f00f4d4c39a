"""What runs inside Ray's processes, and how those reach each other."""
