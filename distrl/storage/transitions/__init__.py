"""One-step transitions as a Parquet table, to and from chunks."""
