"""Reading logs: tables of users' own columns, distrl's Parquet, and Minari datasets."""
