from file_clusters import either, far, far_cluster  # noqa: F401
