"""Places to run model-written code: bubblewrap, Docker, and an unsafe subprocess."""
