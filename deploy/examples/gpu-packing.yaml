# Chart values: keep whole GPU nodes free for large pods. The scores that spread would undo that.
config:
  profiles:
    - plugins:
        score:
          enabled: [{name: GPUFragmentation}]
          disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
      pluginConfig:
        # Spread only the pods that ask for it, and not every Deployment's.
        - name: PodTopologySpread
          args: {defaultingType: List}
