"""Plays a history of jobs through the engine and its queue, in virtual time.

jobs       a CSV file -> jobs
templates  a job -> the pods that it is made of
player     the clock, and the parts of the API server, the controllers and the kubelets
playback   the files' cluster and the jobs -> what became of each
figures    that -> waits, idle GPUs and lost work
summary    those in words or as JSON; `report` and `plots` make a page of them
"""
