"""Who does the work: threads or a Dask cluster, and the scheduler that runs a build's steps."""
