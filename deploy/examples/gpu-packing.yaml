# Chart values: keep whole GPU nodes free for large pods. The two spreading scores would undo that.
config:
  profiles:
    - plugins:
        score:
          enabled: [{name: GPUFragmentation}]
          disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
