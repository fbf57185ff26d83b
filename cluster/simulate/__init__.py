"""Turns manifests, dumps or a live cluster into a simulated one, and schedules its pods.

sources     files, folders and standard input -> objects, checked by `schema`
live        a running cluster -> objects; `installed` finds the configuration of its Berth
scenario    objects -> what the control plane would make of them, through `admission`, `nodes`,
            `outages`, `workloads`, `operators`, `suspension`, `rollouts`, `quotas` and `volumes`
simulation  the engine's decisions on the result; nothing else here calls the engine
planning    answers that take several simulations, such as those of `sizing` and `surges`
verdict     the pods that would be down, and what could not be checked
summary     an answer, in words or as JSON
"""
