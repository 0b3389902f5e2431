"""The steps of a job, as plain functions over the store. None knows which executor runs it."""
