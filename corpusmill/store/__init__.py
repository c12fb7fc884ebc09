"""What lies on disk: the part cache, token files, indexes, manifests and exports."""
