"""What is made of runs once they have trained: tables, figures, reports and exported experience."""
