apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: licensepools.licenses.example.com
spec:
  group: licenses.example.com
  scope: Namespaced
  names: {kind: LicensePool, plural: licensepools}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                seats: {type: integer, minimum: 0}
            status:
              type: object
              properties:
                requested:
                  description: Written by the scheduler. The node of each pod, by the pod's UID.
                  type: object
                  additionalProperties: {type: string}
                granted:
                  description: Written by the license server. The UIDs of the pods that have a seat.
                  type: array
                  items: {type: string}
---
# Bind this to the service account of Berth's replicas.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-licenses
rules:
  - {apiGroups: [licenses.example.com], resources: [licensepools], verbs: [list, watch]}
  - {apiGroups: [licenses.example.com], resources: [licensepools/status], verbs: [patch]}
