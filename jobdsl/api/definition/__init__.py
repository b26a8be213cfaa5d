"""Converts a body, keyword options or an update into the request that defines a job or submits a run."""
