"""Text, tables, Parquet, atomic files, plots and progress. Nothing here knows of models or concepts."""
