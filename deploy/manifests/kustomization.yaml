apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - berth.yaml
images:
  - name: registry.example.com/berth
    # Where you pushed the image.
    newName: registry.example.com/berth
