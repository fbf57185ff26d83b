"""The pods and gangs of operators' kinds, such as a JobSet or a RayCluster.

kinds      the table: each kind's fields, and the function that says what its operator makes
plans      the terms in which those functions answer
fields     the fields of each spec, for `schema`
expansion  plans -> pods and PodGroups in the inventory
"""
