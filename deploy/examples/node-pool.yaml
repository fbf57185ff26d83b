# Chart values: Berth places pods only on the nodes labelled pool=berth.
config:
  profiles:
    - schedulerName: berth
      pluginConfig:
        - name: NodeAffinity
          args:
            addedAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: pool, operator: In, values: [berth]}
