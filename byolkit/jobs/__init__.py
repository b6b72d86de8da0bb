"""One package for each script. No job imports another, and nothing shared imports a job."""
