# The base config of `selftrain-det fit` on a GPU: the same recipe with a larger model.
_BASE_: fit.yaml
MODEL:
  BACKBONE: {ARCH: resnet50}
  FPN: {OUT_CHANNELS: 128}
  RETINANET: {NUM_CONVS: 3}
SOLVER: {BASE_LR: 0.0005, WARMUP_ITERS: 100}
