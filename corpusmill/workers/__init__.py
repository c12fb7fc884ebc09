"""Who does the work: threads or a Dask cluster, and how far they have come."""
