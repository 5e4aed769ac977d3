"""Fault trials. A schedule is run against a subject in real child processes, and checks judge the saved history."""
