"""What is kept of a run, and how it is kept on disk.

record   the run as an object, which can be opened, saved and kept in step with a folder
folder   writing a run's folder while other processes read it
format   the bytes of each file, and the zip that holds them
home     where runs are kept, and their ids
"""
