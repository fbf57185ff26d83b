"""Turns manifests, dumps or a live cluster into a simulated one, and schedules its pods.

sources     files, folders and standard input -> objects, checked by `schema`
live        a running cluster -> objects
scenario    objects -> what the control plane would make of them, through `admission`,
            `nodes`, `workloads` and `volumes`
simulation  the engine's decisions on the result
"""
