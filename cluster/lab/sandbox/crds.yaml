# Generated from the Helm chart by deploy/render.sh. Do not edit.
---
# Source: berth/templates/crds.yaml
# PodGroup and ElasticQuota, for clusters without kubernetes-sigs/scheduler-plugins. They take the
# same objects as that project's definitions.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
  annotations:
    # Removing a definition would delete all of its objects.
    helm.sh/resource-policy: keep
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names: {kind: PodGroup, listKind: PodGroupList, plural: podgroups, singular: podgroup, shortNames: [pg, pgs]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: MinMember, type: integer, jsonPath: .spec.minMember}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Pods that start together or not at all. Each names it in the label scheduling.x-k8s.io/pod-group.
          type: object
          properties:
            spec:
              type: object
              properties:
                minMember:
                  description: No member is bound until this many fit.
                  type: integer
                  format: int32
                  minimum: 1
                minResources:
                  description: No member is bound until the cluster and the quota have this much room.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                scheduleTimeoutSeconds:
                  description: How long the group may stay partly bound.
                  type: integer
                  format: int32
            status:
              description: Left to other controllers. Berth neither reads nor writes it.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
# Source: berth/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticquotas.scheduling.x-k8s.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names: {kind: ElasticQuota, listKind: ElasticQuotaList, plural: elasticquotas, singular: elasticquota, shortNames: [eq, eqs]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Used, type: string, jsonPath: .status.used}
        - {name: Min, type: string, jsonPath: .spec.min}
        - {name: Max, type: string, jsonPath: .spec.max}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A namespace's share of the cluster, which others may borrow while it is idle.
          type: object
          properties:
            spec:
              type: object
              properties:
                min:
                  description: Guaranteed. Borrowers are evicted to give it back.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                max:
                  description: The most that the namespace's bound pods may request. What it leaves out is unlimited.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
            status:
              type: object
              properties:
                used:
                  description: What the namespace's bound, unfinished pods request.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
---
# Source: berth/templates/crds.yaml
# Queue and PodGroup, for clusters without Volcano. They take the same objects as its definitions.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.scheduling.volcano.sh
  annotations:
    # Removing a definition would delete all of its objects.
    helm.sh/resource-policy: keep
spec:
  group: scheduling.volcano.sh
  scope: Cluster
  names: {kind: Queue, listKind: QueueList, plural: queues, singular: queue, shortNames: [q]}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Deserved, type: string, jsonPath: .spec.deserved}
        - {name: Allocated, type: string, jsonPath: .status.allocated}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A team's or a department's part of the cluster. The annotation berth/namespaces lists who may use it.
          type: object
          properties:
            spec:
              type: object
              properties:
                parent:
                  description: The queue whose share this one divides with its siblings. Only a queue without children takes pods.
                  type: string
                deserved:
                  description: Lent while it is idle, and taken back by evicting borrowers.
                  type: object
                  additionalProperties: &quantity
                    x-kubernetes-int-or-string: true
                    pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                guarantee:
                  type: object
                  properties:
                    resource:
                      description: Never lent, even while it is idle.
                      type: object
                      additionalProperties: *quantity
                capability:
                  description: The most that the queue and its descendants may use. What it leaves out is unlimited.
                  type: object
                  additionalProperties: *quantity
                weight:
                  description: Its part of what is left once its siblings have what they deserve. The default is 1.
                  type: integer
                  format: int32
                  minimum: 1
                  maximum: 65535
                priority:
                  description: Siblings with a higher one get what is left first.
                  type: integer
                  format: int32
                reclaimable:
                  description: If false, other queues never evict its pods.
                  type: boolean
                affinity:
                  description: Not supported. A queue that sets it takes no pods.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                dequeueStrategy: {description: Ignored., type: string}
                type: {description: Ignored., type: string}
                extendClusters:
                  description: Ignored.
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                state:
                  description: Only an Open queue takes pods. Berth fills it in once, and never changes it.
                  type: string
                allocated:
                  description: What the placed pods of the queue and its descendants request.
                  type: object
                  additionalProperties: *quantity
                pending: &count
                  description: The number of its PodGroups in this phase.
                  type: integer
                  format: int32
                inqueue: *count
                running: *count
                completed: *count
                unknown: *count
---
# Source: berth/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.volcano.sh
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: scheduling.volcano.sh
  scope: Namespaced
  names: {kind: PodGroup, listKind: PodGroupList, plural: podgroups, singular: podgroup}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: MinMember, type: integer, jsonPath: .spec.minMember}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Pods that start together or not at all. Each names it in the annotation scheduling.k8s.io/group-name.
          type: object
          properties:
            spec:
              type: object
              # Operators write more. Were it dropped, Berth could not say what it does not support.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                queue:
                  description: The Queue that its pods are charged to.
                  type: string
                minMember:
                  description: No member is bound until this many fit.
                  type: integer
                  format: int32
                  minimum: 0
                minTaskMember:
                  description: The same for each task, which a pod names in the annotation volcano.sh/task-spec.
                  type: object
                  additionalProperties: {type: integer, format: int32, minimum: 0}
                minResources:
                  description: No member is bound until the cluster and the queue have this much room.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                priorityClassName:
                  description: The priority of the whole group.
                  type: string
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
