"""Services with no knowledge of PRMs: files, devices, ranks, HTTP and resumable jobs."""
