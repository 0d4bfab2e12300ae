# Written by listings.py. Do not edit.
detections:
- [0.2365, 5.98177, 63.18975, 48.0, 0.58571, 2.0]
- [0.01081, 5.25665, 39.42896, 34.21107, 0.57833, 2.0]
- [26.38543, 23.81782, 62.13142, 48.0, 0.57698, 1.0]
texts:
  config.yaml: |
    data: FOLDER/pets
    data_path: FOLDER/datasets
    exif: auto
    ignore_difficult: false
    cache: auto
    compound_coef: 0
    backbone: test_efficientnet
    image_size: [64, 64]
    tile: 0
    pretrained: none
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    anchor_scale: 4.0
    anchors_scales: [1.0, 1.2599210498948732, 1.5874010519681994]
    anchors_ratios:
    - [1.0, 1.0]
    - [1.4, 0.7]
    - [0.7, 1.4]
    max_detections: 100
    nms_threshold: 0.6
    recipe: default
    num_epochs: 300
    batch_size: 2
    optim: adamw
    lr: 0.004
    backbone_lr_factor: 0.25
    weight_decay: 0.05
    warmup_epochs: 15.0
    ema_decay: 0.98485
    clip_norm: 10.0
    head_only: false
    freeze_bn: false
    share_class_weights: true
    anchors_per_box: 24
    progressive_freezing: false
    seed: 0
    val_interval: 1
    es_patience: 0
    es_min_delta: 0.0
    augment: ramp
    flip: 0.5
    vertical_flip: 0.0
    mosaic: 0.0
    object_crop: 0.8
    device: cpu
    precision: auto
    accumulate: 1
    low_memory: false
    compile: false
    saved_path: FOLDER/logs
    save_time: 120.0
    debug: false
  metrics.jsonl: |
    {"epoch": 1, "step": 2, "train_loss": 2.700709908154546, "val_loss": 2.824617385864258, "AP": 0.011275486012328117, "AP50": 0.05185185185185185, "precision": 0.06666666666666667, "recall": 0.3333333333333333, "images_per_second": 20.531625937876242, "seconds": 0.1461160460003157, "skipped_steps": 0}
export: {compound_coef: '0', model: '"d0"', backbone: '"test_efficientnet"', image_size: '[64, 64]', classes: '["cat",
    "dog", "hen"]', category_ids: '[1, 2, 3]', anchors: '{"scale": 4.0, "scales": [1.0, 1.2599210498948732, 1.5874010519681994],
    "ratios": [[1.0, 1.0], [1.4, 0.7], [0.7, 1.4]]}', mean: '[0.485, 0.456, 0.406]', std: '[0.229, 0.224, 0.225]',
  zero_pool_padding: 'false', white_level: 'null', dark_level: '0', max_detections: '100', nms_threshold: '0.6',
  box_voting: 'true', agnostic_nms: 'true', tile: 'null', score_threshold: '0.010019587818533182', class_thresholds: '[null,
    null, null]', efficientdet_export_version: '2', precision: '"fp32"', graph_nms: '"per_class"', canvas_color: '[124,
    116, 104]', preprocessing: '"Resize the upright RGB image to fit 64x64 (bilinear, antialiased), keeping its
    aspect ratio, and pad it at the right and bottom with canvas_color. The graph applies mean and std itself."'}
checkpoints:
  best.pth:
    format_version: 3
    spec: &id001
      compound_coef: 0
      model: d0
      backbone: test_efficientnet
      image_size: !!python/tuple [64, 64]
      classes: !!python/tuple [cat, dog, hen]
      category_ids: !!python/tuple [1, 2, 3]
      anchors:
        scale: 4.0
        scales: !!python/tuple [1.0, 1.2599210498948732, 1.5874010519681994]
        ratios: !!python/tuple
        - !!python/tuple [1.0, 1.0]
        - !!python/tuple [1.4, 0.7]
        - !!python/tuple [0.7, 1.4]
      mean: !!python/tuple [0.485, 0.456, 0.406]
      std: !!python/tuple [0.229, 0.224, 0.225]
      zero_pool_padding: false
      white_level: null
      dark_level: 0
      max_detections: 100
      nms_threshold: 0.6
      box_voting: true
      agnostic_nms: true
      tile: null
      score_threshold: 0.010019587818533182
      class_thresholds: !!python/tuple [null, null, null]
    model: &id002 {backbone.body.conv_stem.weight: torch.float32 24 3 3 3, backbone.body.bn1.weight: torch.float32
        24, backbone.body.bn1.bias: torch.float32 24, backbone.body.bn1.running_mean: torch.float32 24, backbone.body.bn1.running_var: torch.float32
        24, backbone.body.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.0.0.conv.weight: torch.float32
        16 24 3 3, backbone.body.blocks.0.0.bn1.weight: torch.float32 16, backbone.body.blocks.0.0.bn1.bias: torch.float32
        16, backbone.body.blocks.0.0.bn1.running_mean: torch.float32 16, backbone.body.blocks.0.0.bn1.running_var: torch.float32
        16, backbone.body.blocks.0.0.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.1.0.conv_exp.weight: torch.float32
        64 16 3 3, backbone.body.blocks.1.0.bn1.weight: torch.float32 64, backbone.body.blocks.1.0.bn1.bias: torch.float32
        64, backbone.body.blocks.1.0.bn1.running_mean: torch.float32 64, backbone.body.blocks.1.0.bn1.running_var: torch.float32
        64, backbone.body.blocks.1.0.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.1.0.conv_pwl.weight: torch.float32
        24 64 1 1, backbone.body.blocks.1.0.bn2.weight: torch.float32 24, backbone.body.blocks.1.0.bn2.bias: torch.float32
        24, backbone.body.blocks.1.0.bn2.running_mean: torch.float32 24, backbone.body.blocks.1.0.bn2.running_var: torch.float32
        24, backbone.body.blocks.1.0.bn2.num_batches_tracked: torch.int64, backbone.body.blocks.2.0.conv_exp.weight: torch.float32
        96 24 3 3, backbone.body.blocks.2.0.bn1.weight: torch.float32 96, backbone.body.blocks.2.0.bn1.bias: torch.float32
        96, backbone.body.blocks.2.0.bn1.running_mean: torch.float32 96, backbone.body.blocks.2.0.bn1.running_var: torch.float32
        96, backbone.body.blocks.2.0.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.2.0.conv_pwl.weight: torch.float32
        32 96 1 1, backbone.body.blocks.2.0.bn2.weight: torch.float32 32, backbone.body.blocks.2.0.bn2.bias: torch.float32
        32, backbone.body.blocks.2.0.bn2.running_mean: torch.float32 32, backbone.body.blocks.2.0.bn2.running_var: torch.float32
        32, backbone.body.blocks.2.0.bn2.num_batches_tracked: torch.int64, backbone.body.blocks.3.0.conv_pw.weight: torch.float32
        128 32 1 1, backbone.body.blocks.3.0.bn1.weight: torch.float32 128, backbone.body.blocks.3.0.bn1.bias: torch.float32
        128, backbone.body.blocks.3.0.bn1.running_mean: torch.float32 128, backbone.body.blocks.3.0.bn1.running_var: torch.float32
        128, backbone.body.blocks.3.0.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.3.0.conv_dw.weight: torch.float32
        128 1 3 3, backbone.body.blocks.3.0.bn2.weight: torch.float32 128, backbone.body.blocks.3.0.bn2.bias: torch.float32
        128, backbone.body.blocks.3.0.bn2.running_mean: torch.float32 128, backbone.body.blocks.3.0.bn2.running_var: torch.float32
        128, backbone.body.blocks.3.0.bn2.num_batches_tracked: torch.int64, backbone.body.blocks.3.0.se.conv_reduce.weight: torch.float32
        8 128 1 1, backbone.body.blocks.3.0.se.conv_reduce.bias: torch.float32 8, backbone.body.blocks.3.0.se.conv_expand.weight: torch.float32
        128 8 1 1, backbone.body.blocks.3.0.se.conv_expand.bias: torch.float32 128, backbone.body.blocks.3.0.conv_pwl.weight: torch.float32
        48 128 1 1, backbone.body.blocks.3.0.bn3.weight: torch.float32 48, backbone.body.blocks.3.0.bn3.bias: torch.float32
        48, backbone.body.blocks.3.0.bn3.running_mean: torch.float32 48, backbone.body.blocks.3.0.bn3.running_var: torch.float32
        48, backbone.body.blocks.3.0.bn3.num_batches_tracked: torch.int64, backbone.body.blocks.4.0.conv_pw.weight: torch.float32
        192 48 1 1, backbone.body.blocks.4.0.bn1.weight: torch.float32 192, backbone.body.blocks.4.0.bn1.bias: torch.float32
        192, backbone.body.blocks.4.0.bn1.running_mean: torch.float32 192, backbone.body.blocks.4.0.bn1.running_var: torch.float32
        192, backbone.body.blocks.4.0.bn1.num_batches_tracked: torch.int64, backbone.body.blocks.4.0.conv_dw.weight: torch.float32
        192 1 3 3, backbone.body.blocks.4.0.bn2.weight: torch.float32 192, backbone.body.blocks.4.0.bn2.bias: torch.float32
        192, backbone.body.blocks.4.0.bn2.running_mean: torch.float32 192, backbone.body.blocks.4.0.bn2.running_var: torch.float32
        192, backbone.body.blocks.4.0.bn2.num_batches_tracked: torch.int64, backbone.body.blocks.4.0.se.conv_reduce.weight: torch.float32
        12 192 1 1, backbone.body.blocks.4.0.se.conv_reduce.bias: torch.float32 12, backbone.body.blocks.4.0.se.conv_expand.weight: torch.float32
        192 12 1 1, backbone.body.blocks.4.0.se.conv_expand.bias: torch.float32 192, backbone.body.blocks.4.0.conv_pwl.weight: torch.float32
        64 192 1 1, backbone.body.blocks.4.0.bn3.weight: torch.float32 64, backbone.body.blocks.4.0.bn3.bias: torch.float32
        64, backbone.body.blocks.4.0.bn3.running_mean: torch.float32 64, backbone.body.blocks.4.0.bn3.running_var: torch.float32
        64, backbone.body.blocks.4.0.bn3.num_batches_tracked: torch.int64, bifpn.laterals.0.conv.weight: torch.float32
        64 32 1 1, bifpn.laterals.0.conv.bias: torch.float32 64, bifpn.laterals.0.norm.weight: torch.float32 64,
      bifpn.laterals.0.norm.bias: torch.float32 64, bifpn.laterals.0.norm.running_mean: torch.float32 64, bifpn.laterals.0.norm.running_var: torch.float32
        64, bifpn.laterals.0.norm.num_batches_tracked: torch.int64, bifpn.laterals.1.conv.weight: torch.float32
        64 48 1 1, bifpn.laterals.1.conv.bias: torch.float32 64, bifpn.laterals.1.norm.weight: torch.float32 64,
      bifpn.laterals.1.norm.bias: torch.float32 64, bifpn.laterals.1.norm.running_mean: torch.float32 64, bifpn.laterals.1.norm.running_var: torch.float32
        64, bifpn.laterals.1.norm.num_batches_tracked: torch.int64, bifpn.laterals.2.conv.weight: torch.float32
        64 64 1 1, bifpn.laterals.2.conv.bias: torch.float32 64, bifpn.laterals.2.norm.weight: torch.float32 64,
      bifpn.laterals.2.norm.bias: torch.float32 64, bifpn.laterals.2.norm.running_mean: torch.float32 64, bifpn.laterals.2.norm.running_var: torch.float32
        64, bifpn.laterals.2.norm.num_batches_tracked: torch.int64, bifpn.skip_laterals.0.conv.weight: torch.float32
        64 48 1 1, bifpn.skip_laterals.0.conv.bias: torch.float32 64, bifpn.skip_laterals.0.norm.weight: torch.float32
        64, bifpn.skip_laterals.0.norm.bias: torch.float32 64, bifpn.skip_laterals.0.norm.running_mean: torch.float32
        64, bifpn.skip_laterals.0.norm.running_var: torch.float32 64, bifpn.skip_laterals.0.norm.num_batches_tracked: torch.int64,
      bifpn.skip_laterals.1.conv.weight: torch.float32 64 64 1 1, bifpn.skip_laterals.1.conv.bias: torch.float32
        64, bifpn.skip_laterals.1.norm.weight: torch.float32 64, bifpn.skip_laterals.1.norm.bias: torch.float32
        64, bifpn.skip_laterals.1.norm.running_mean: torch.float32 64, bifpn.skip_laterals.1.norm.running_var: torch.float32
        64, bifpn.skip_laterals.1.norm.num_batches_tracked: torch.int64, bifpn.p6_lateral.conv.weight: torch.float32
        64 64 1 1, bifpn.p6_lateral.conv.bias: torch.float32 64, bifpn.p6_lateral.norm.weight: torch.float32 64,
      bifpn.p6_lateral.norm.bias: torch.float32 64, bifpn.p6_lateral.norm.running_mean: torch.float32 64, bifpn.p6_lateral.norm.running_var: torch.float32
        64, bifpn.p6_lateral.norm.num_batches_tracked: torch.int64, bifpn.cells.0.top_down.0.fusion: torch.float32
        2, bifpn.cells.0.top_down.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.0.top_down.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.0.top_down.0.pointwise.bias: torch.float32 64, bifpn.cells.0.top_down.0.norm.weight: torch.float32
        64, bifpn.cells.0.top_down.0.norm.bias: torch.float32 64, bifpn.cells.0.top_down.0.norm.running_mean: torch.float32
        64, bifpn.cells.0.top_down.0.norm.running_var: torch.float32 64, bifpn.cells.0.top_down.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.0.top_down.1.fusion: torch.float32 2, bifpn.cells.0.top_down.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.0.top_down.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.0.top_down.1.pointwise.bias: torch.float32
        64, bifpn.cells.0.top_down.1.norm.weight: torch.float32 64, bifpn.cells.0.top_down.1.norm.bias: torch.float32
        64, bifpn.cells.0.top_down.1.norm.running_mean: torch.float32 64, bifpn.cells.0.top_down.1.norm.running_var: torch.float32
        64, bifpn.cells.0.top_down.1.norm.num_batches_tracked: torch.int64, bifpn.cells.0.top_down.2.fusion: torch.float32
        2, bifpn.cells.0.top_down.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.0.top_down.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.0.top_down.2.pointwise.bias: torch.float32 64, bifpn.cells.0.top_down.2.norm.weight: torch.float32
        64, bifpn.cells.0.top_down.2.norm.bias: torch.float32 64, bifpn.cells.0.top_down.2.norm.running_mean: torch.float32
        64, bifpn.cells.0.top_down.2.norm.running_var: torch.float32 64, bifpn.cells.0.top_down.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.0.top_down.3.fusion: torch.float32 2, bifpn.cells.0.top_down.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.0.top_down.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.0.top_down.3.pointwise.bias: torch.float32
        64, bifpn.cells.0.top_down.3.norm.weight: torch.float32 64, bifpn.cells.0.top_down.3.norm.bias: torch.float32
        64, bifpn.cells.0.top_down.3.norm.running_mean: torch.float32 64, bifpn.cells.0.top_down.3.norm.running_var: torch.float32
        64, bifpn.cells.0.top_down.3.norm.num_batches_tracked: torch.int64, bifpn.cells.0.bottom_up.0.fusion: torch.float32
        3, bifpn.cells.0.bottom_up.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.0.bottom_up.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.0.bottom_up.0.pointwise.bias: torch.float32 64, bifpn.cells.0.bottom_up.0.norm.weight: torch.float32
        64, bifpn.cells.0.bottom_up.0.norm.bias: torch.float32 64, bifpn.cells.0.bottom_up.0.norm.running_mean: torch.float32
        64, bifpn.cells.0.bottom_up.0.norm.running_var: torch.float32 64, bifpn.cells.0.bottom_up.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.0.bottom_up.1.fusion: torch.float32 3, bifpn.cells.0.bottom_up.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.0.bottom_up.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.0.bottom_up.1.pointwise.bias: torch.float32
        64, bifpn.cells.0.bottom_up.1.norm.weight: torch.float32 64, bifpn.cells.0.bottom_up.1.norm.bias: torch.float32
        64, bifpn.cells.0.bottom_up.1.norm.running_mean: torch.float32 64, bifpn.cells.0.bottom_up.1.norm.running_var: torch.float32
        64, bifpn.cells.0.bottom_up.1.norm.num_batches_tracked: torch.int64, bifpn.cells.0.bottom_up.2.fusion: torch.float32
        3, bifpn.cells.0.bottom_up.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.0.bottom_up.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.0.bottom_up.2.pointwise.bias: torch.float32 64, bifpn.cells.0.bottom_up.2.norm.weight: torch.float32
        64, bifpn.cells.0.bottom_up.2.norm.bias: torch.float32 64, bifpn.cells.0.bottom_up.2.norm.running_mean: torch.float32
        64, bifpn.cells.0.bottom_up.2.norm.running_var: torch.float32 64, bifpn.cells.0.bottom_up.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.0.bottom_up.3.fusion: torch.float32 2, bifpn.cells.0.bottom_up.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.0.bottom_up.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.0.bottom_up.3.pointwise.bias: torch.float32
        64, bifpn.cells.0.bottom_up.3.norm.weight: torch.float32 64, bifpn.cells.0.bottom_up.3.norm.bias: torch.float32
        64, bifpn.cells.0.bottom_up.3.norm.running_mean: torch.float32 64, bifpn.cells.0.bottom_up.3.norm.running_var: torch.float32
        64, bifpn.cells.0.bottom_up.3.norm.num_batches_tracked: torch.int64, bifpn.cells.1.top_down.0.fusion: torch.float32
        2, bifpn.cells.1.top_down.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.1.top_down.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.1.top_down.0.pointwise.bias: torch.float32 64, bifpn.cells.1.top_down.0.norm.weight: torch.float32
        64, bifpn.cells.1.top_down.0.norm.bias: torch.float32 64, bifpn.cells.1.top_down.0.norm.running_mean: torch.float32
        64, bifpn.cells.1.top_down.0.norm.running_var: torch.float32 64, bifpn.cells.1.top_down.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.1.top_down.1.fusion: torch.float32 2, bifpn.cells.1.top_down.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.1.top_down.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.1.top_down.1.pointwise.bias: torch.float32
        64, bifpn.cells.1.top_down.1.norm.weight: torch.float32 64, bifpn.cells.1.top_down.1.norm.bias: torch.float32
        64, bifpn.cells.1.top_down.1.norm.running_mean: torch.float32 64, bifpn.cells.1.top_down.1.norm.running_var: torch.float32
        64, bifpn.cells.1.top_down.1.norm.num_batches_tracked: torch.int64, bifpn.cells.1.top_down.2.fusion: torch.float32
        2, bifpn.cells.1.top_down.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.1.top_down.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.1.top_down.2.pointwise.bias: torch.float32 64, bifpn.cells.1.top_down.2.norm.weight: torch.float32
        64, bifpn.cells.1.top_down.2.norm.bias: torch.float32 64, bifpn.cells.1.top_down.2.norm.running_mean: torch.float32
        64, bifpn.cells.1.top_down.2.norm.running_var: torch.float32 64, bifpn.cells.1.top_down.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.1.top_down.3.fusion: torch.float32 2, bifpn.cells.1.top_down.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.1.top_down.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.1.top_down.3.pointwise.bias: torch.float32
        64, bifpn.cells.1.top_down.3.norm.weight: torch.float32 64, bifpn.cells.1.top_down.3.norm.bias: torch.float32
        64, bifpn.cells.1.top_down.3.norm.running_mean: torch.float32 64, bifpn.cells.1.top_down.3.norm.running_var: torch.float32
        64, bifpn.cells.1.top_down.3.norm.num_batches_tracked: torch.int64, bifpn.cells.1.bottom_up.0.fusion: torch.float32
        3, bifpn.cells.1.bottom_up.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.1.bottom_up.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.1.bottom_up.0.pointwise.bias: torch.float32 64, bifpn.cells.1.bottom_up.0.norm.weight: torch.float32
        64, bifpn.cells.1.bottom_up.0.norm.bias: torch.float32 64, bifpn.cells.1.bottom_up.0.norm.running_mean: torch.float32
        64, bifpn.cells.1.bottom_up.0.norm.running_var: torch.float32 64, bifpn.cells.1.bottom_up.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.1.bottom_up.1.fusion: torch.float32 3, bifpn.cells.1.bottom_up.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.1.bottom_up.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.1.bottom_up.1.pointwise.bias: torch.float32
        64, bifpn.cells.1.bottom_up.1.norm.weight: torch.float32 64, bifpn.cells.1.bottom_up.1.norm.bias: torch.float32
        64, bifpn.cells.1.bottom_up.1.norm.running_mean: torch.float32 64, bifpn.cells.1.bottom_up.1.norm.running_var: torch.float32
        64, bifpn.cells.1.bottom_up.1.norm.num_batches_tracked: torch.int64, bifpn.cells.1.bottom_up.2.fusion: torch.float32
        3, bifpn.cells.1.bottom_up.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.1.bottom_up.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.1.bottom_up.2.pointwise.bias: torch.float32 64, bifpn.cells.1.bottom_up.2.norm.weight: torch.float32
        64, bifpn.cells.1.bottom_up.2.norm.bias: torch.float32 64, bifpn.cells.1.bottom_up.2.norm.running_mean: torch.float32
        64, bifpn.cells.1.bottom_up.2.norm.running_var: torch.float32 64, bifpn.cells.1.bottom_up.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.1.bottom_up.3.fusion: torch.float32 2, bifpn.cells.1.bottom_up.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.1.bottom_up.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.1.bottom_up.3.pointwise.bias: torch.float32
        64, bifpn.cells.1.bottom_up.3.norm.weight: torch.float32 64, bifpn.cells.1.bottom_up.3.norm.bias: torch.float32
        64, bifpn.cells.1.bottom_up.3.norm.running_mean: torch.float32 64, bifpn.cells.1.bottom_up.3.norm.running_var: torch.float32
        64, bifpn.cells.1.bottom_up.3.norm.num_batches_tracked: torch.int64, bifpn.cells.2.top_down.0.fusion: torch.float32
        2, bifpn.cells.2.top_down.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.2.top_down.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.2.top_down.0.pointwise.bias: torch.float32 64, bifpn.cells.2.top_down.0.norm.weight: torch.float32
        64, bifpn.cells.2.top_down.0.norm.bias: torch.float32 64, bifpn.cells.2.top_down.0.norm.running_mean: torch.float32
        64, bifpn.cells.2.top_down.0.norm.running_var: torch.float32 64, bifpn.cells.2.top_down.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.2.top_down.1.fusion: torch.float32 2, bifpn.cells.2.top_down.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.2.top_down.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.2.top_down.1.pointwise.bias: torch.float32
        64, bifpn.cells.2.top_down.1.norm.weight: torch.float32 64, bifpn.cells.2.top_down.1.norm.bias: torch.float32
        64, bifpn.cells.2.top_down.1.norm.running_mean: torch.float32 64, bifpn.cells.2.top_down.1.norm.running_var: torch.float32
        64, bifpn.cells.2.top_down.1.norm.num_batches_tracked: torch.int64, bifpn.cells.2.top_down.2.fusion: torch.float32
        2, bifpn.cells.2.top_down.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.2.top_down.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.2.top_down.2.pointwise.bias: torch.float32 64, bifpn.cells.2.top_down.2.norm.weight: torch.float32
        64, bifpn.cells.2.top_down.2.norm.bias: torch.float32 64, bifpn.cells.2.top_down.2.norm.running_mean: torch.float32
        64, bifpn.cells.2.top_down.2.norm.running_var: torch.float32 64, bifpn.cells.2.top_down.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.2.top_down.3.fusion: torch.float32 2, bifpn.cells.2.top_down.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.2.top_down.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.2.top_down.3.pointwise.bias: torch.float32
        64, bifpn.cells.2.top_down.3.norm.weight: torch.float32 64, bifpn.cells.2.top_down.3.norm.bias: torch.float32
        64, bifpn.cells.2.top_down.3.norm.running_mean: torch.float32 64, bifpn.cells.2.top_down.3.norm.running_var: torch.float32
        64, bifpn.cells.2.top_down.3.norm.num_batches_tracked: torch.int64, bifpn.cells.2.bottom_up.0.fusion: torch.float32
        3, bifpn.cells.2.bottom_up.0.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.2.bottom_up.0.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.2.bottom_up.0.pointwise.bias: torch.float32 64, bifpn.cells.2.bottom_up.0.norm.weight: torch.float32
        64, bifpn.cells.2.bottom_up.0.norm.bias: torch.float32 64, bifpn.cells.2.bottom_up.0.norm.running_mean: torch.float32
        64, bifpn.cells.2.bottom_up.0.norm.running_var: torch.float32 64, bifpn.cells.2.bottom_up.0.norm.num_batches_tracked: torch.int64,
      bifpn.cells.2.bottom_up.1.fusion: torch.float32 3, bifpn.cells.2.bottom_up.1.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.2.bottom_up.1.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.2.bottom_up.1.pointwise.bias: torch.float32
        64, bifpn.cells.2.bottom_up.1.norm.weight: torch.float32 64, bifpn.cells.2.bottom_up.1.norm.bias: torch.float32
        64, bifpn.cells.2.bottom_up.1.norm.running_mean: torch.float32 64, bifpn.cells.2.bottom_up.1.norm.running_var: torch.float32
        64, bifpn.cells.2.bottom_up.1.norm.num_batches_tracked: torch.int64, bifpn.cells.2.bottom_up.2.fusion: torch.float32
        3, bifpn.cells.2.bottom_up.2.depthwise.weight: torch.float32 64 1 3 3, bifpn.cells.2.bottom_up.2.pointwise.weight: torch.float32
        64 64 1 1, bifpn.cells.2.bottom_up.2.pointwise.bias: torch.float32 64, bifpn.cells.2.bottom_up.2.norm.weight: torch.float32
        64, bifpn.cells.2.bottom_up.2.norm.bias: torch.float32 64, bifpn.cells.2.bottom_up.2.norm.running_mean: torch.float32
        64, bifpn.cells.2.bottom_up.2.norm.running_var: torch.float32 64, bifpn.cells.2.bottom_up.2.norm.num_batches_tracked: torch.int64,
      bifpn.cells.2.bottom_up.3.fusion: torch.float32 2, bifpn.cells.2.bottom_up.3.depthwise.weight: torch.float32
        64 1 3 3, bifpn.cells.2.bottom_up.3.pointwise.weight: torch.float32 64 64 1 1, bifpn.cells.2.bottom_up.3.pointwise.bias: torch.float32
        64, bifpn.cells.2.bottom_up.3.norm.weight: torch.float32 64, bifpn.cells.2.bottom_up.3.norm.bias: torch.float32
        64, bifpn.cells.2.bottom_up.3.norm.running_mean: torch.float32 64, bifpn.cells.2.bottom_up.3.norm.running_var: torch.float32
        64, bifpn.cells.2.bottom_up.3.norm.num_batches_tracked: torch.int64, class_head.layers.0.depthwise.weight: torch.float32
        64 1 3 3, class_head.layers.0.pointwise.weight: torch.float32 64 64 1 1, class_head.layers.0.pointwise.bias: torch.float32
        64, class_head.layers.0.norms.0.weight: torch.float32 64, class_head.layers.0.norms.0.bias: torch.float32
        64, class_head.layers.0.norms.0.running_mean: torch.float32 64, class_head.layers.0.norms.0.running_var: torch.float32
        64, class_head.layers.0.norms.0.num_batches_tracked: torch.int64, class_head.layers.0.norms.1.weight: torch.float32
        64, class_head.layers.0.norms.1.bias: torch.float32 64, class_head.layers.0.norms.1.running_mean: torch.float32
        64, class_head.layers.0.norms.1.running_var: torch.float32 64, class_head.layers.0.norms.1.num_batches_tracked: torch.int64,
      class_head.layers.0.norms.2.weight: torch.float32 64, class_head.layers.0.norms.2.bias: torch.float32 64,
      class_head.layers.0.norms.2.running_mean: torch.float32 64, class_head.layers.0.norms.2.running_var: torch.float32
        64, class_head.layers.0.norms.2.num_batches_tracked: torch.int64, class_head.layers.0.norms.3.weight: torch.float32
        64, class_head.layers.0.norms.3.bias: torch.float32 64, class_head.layers.0.norms.3.running_mean: torch.float32
        64, class_head.layers.0.norms.3.running_var: torch.float32 64, class_head.layers.0.norms.3.num_batches_tracked: torch.int64,
      class_head.layers.0.norms.4.weight: torch.float32 64, class_head.layers.0.norms.4.bias: torch.float32 64,
      class_head.layers.0.norms.4.running_mean: torch.float32 64, class_head.layers.0.norms.4.running_var: torch.float32
        64, class_head.layers.0.norms.4.num_batches_tracked: torch.int64, class_head.layers.1.depthwise.weight: torch.float32
        64 1 3 3, class_head.layers.1.pointwise.weight: torch.float32 64 64 1 1, class_head.layers.1.pointwise.bias: torch.float32
        64, class_head.layers.1.norms.0.weight: torch.float32 64, class_head.layers.1.norms.0.bias: torch.float32
        64, class_head.layers.1.norms.0.running_mean: torch.float32 64, class_head.layers.1.norms.0.running_var: torch.float32
        64, class_head.layers.1.norms.0.num_batches_tracked: torch.int64, class_head.layers.1.norms.1.weight: torch.float32
        64, class_head.layers.1.norms.1.bias: torch.float32 64, class_head.layers.1.norms.1.running_mean: torch.float32
        64, class_head.layers.1.norms.1.running_var: torch.float32 64, class_head.layers.1.norms.1.num_batches_tracked: torch.int64,
      class_head.layers.1.norms.2.weight: torch.float32 64, class_head.layers.1.norms.2.bias: torch.float32 64,
      class_head.layers.1.norms.2.running_mean: torch.float32 64, class_head.layers.1.norms.2.running_var: torch.float32
        64, class_head.layers.1.norms.2.num_batches_tracked: torch.int64, class_head.layers.1.norms.3.weight: torch.float32
        64, class_head.layers.1.norms.3.bias: torch.float32 64, class_head.layers.1.norms.3.running_mean: torch.float32
        64, class_head.layers.1.norms.3.running_var: torch.float32 64, class_head.layers.1.norms.3.num_batches_tracked: torch.int64,
      class_head.layers.1.norms.4.weight: torch.float32 64, class_head.layers.1.norms.4.bias: torch.float32 64,
      class_head.layers.1.norms.4.running_mean: torch.float32 64, class_head.layers.1.norms.4.running_var: torch.float32
        64, class_head.layers.1.norms.4.num_batches_tracked: torch.int64, class_head.layers.2.depthwise.weight: torch.float32
        64 1 3 3, class_head.layers.2.pointwise.weight: torch.float32 64 64 1 1, class_head.layers.2.pointwise.bias: torch.float32
        64, class_head.layers.2.norms.0.weight: torch.float32 64, class_head.layers.2.norms.0.bias: torch.float32
        64, class_head.layers.2.norms.0.running_mean: torch.float32 64, class_head.layers.2.norms.0.running_var: torch.float32
        64, class_head.layers.2.norms.0.num_batches_tracked: torch.int64, class_head.layers.2.norms.1.weight: torch.float32
        64, class_head.layers.2.norms.1.bias: torch.float32 64, class_head.layers.2.norms.1.running_mean: torch.float32
        64, class_head.layers.2.norms.1.running_var: torch.float32 64, class_head.layers.2.norms.1.num_batches_tracked: torch.int64,
      class_head.layers.2.norms.2.weight: torch.float32 64, class_head.layers.2.norms.2.bias: torch.float32 64,
      class_head.layers.2.norms.2.running_mean: torch.float32 64, class_head.layers.2.norms.2.running_var: torch.float32
        64, class_head.layers.2.norms.2.num_batches_tracked: torch.int64, class_head.layers.2.norms.3.weight: torch.float32
        64, class_head.layers.2.norms.3.bias: torch.float32 64, class_head.layers.2.norms.3.running_mean: torch.float32
        64, class_head.layers.2.norms.3.running_var: torch.float32 64, class_head.layers.2.norms.3.num_batches_tracked: torch.int64,
      class_head.layers.2.norms.4.weight: torch.float32 64, class_head.layers.2.norms.4.bias: torch.float32 64,
      class_head.layers.2.norms.4.running_mean: torch.float32 64, class_head.layers.2.norms.4.running_var: torch.float32
        64, class_head.layers.2.norms.4.num_batches_tracked: torch.int64, class_head.depthwise.weight: torch.float32
        64 1 3 3, class_head.predict.weight: torch.float32 27 64 1 1, class_head.predict.bias: torch.float32 27,
      box_head.layers.0.depthwise.weight: torch.float32 64 1 3 3, box_head.layers.0.pointwise.weight: torch.float32
        64 64 1 1, box_head.layers.0.pointwise.bias: torch.float32 64, box_head.layers.0.norms.0.weight: torch.float32
        64, box_head.layers.0.norms.0.bias: torch.float32 64, box_head.layers.0.norms.0.running_mean: torch.float32
        64, box_head.layers.0.norms.0.running_var: torch.float32 64, box_head.layers.0.norms.0.num_batches_tracked: torch.int64,
      box_head.layers.0.norms.1.weight: torch.float32 64, box_head.layers.0.norms.1.bias: torch.float32 64, box_head.layers.0.norms.1.running_mean: torch.float32
        64, box_head.layers.0.norms.1.running_var: torch.float32 64, box_head.layers.0.norms.1.num_batches_tracked: torch.int64,
      box_head.layers.0.norms.2.weight: torch.float32 64, box_head.layers.0.norms.2.bias: torch.float32 64, box_head.layers.0.norms.2.running_mean: torch.float32
        64, box_head.layers.0.norms.2.running_var: torch.float32 64, box_head.layers.0.norms.2.num_batches_tracked: torch.int64,
      box_head.layers.0.norms.3.weight: torch.float32 64, box_head.layers.0.norms.3.bias: torch.float32 64, box_head.layers.0.norms.3.running_mean: torch.float32
        64, box_head.layers.0.norms.3.running_var: torch.float32 64, box_head.layers.0.norms.3.num_batches_tracked: torch.int64,
      box_head.layers.0.norms.4.weight: torch.float32 64, box_head.layers.0.norms.4.bias: torch.float32 64, box_head.layers.0.norms.4.running_mean: torch.float32
        64, box_head.layers.0.norms.4.running_var: torch.float32 64, box_head.layers.0.norms.4.num_batches_tracked: torch.int64,
      box_head.layers.1.depthwise.weight: torch.float32 64 1 3 3, box_head.layers.1.pointwise.weight: torch.float32
        64 64 1 1, box_head.layers.1.pointwise.bias: torch.float32 64, box_head.layers.1.norms.0.weight: torch.float32
        64, box_head.layers.1.norms.0.bias: torch.float32 64, box_head.layers.1.norms.0.running_mean: torch.float32
        64, box_head.layers.1.norms.0.running_var: torch.float32 64, box_head.layers.1.norms.0.num_batches_tracked: torch.int64,
      box_head.layers.1.norms.1.weight: torch.float32 64, box_head.layers.1.norms.1.bias: torch.float32 64, box_head.layers.1.norms.1.running_mean: torch.float32
        64, box_head.layers.1.norms.1.running_var: torch.float32 64, box_head.layers.1.norms.1.num_batches_tracked: torch.int64,
      box_head.layers.1.norms.2.weight: torch.float32 64, box_head.layers.1.norms.2.bias: torch.float32 64, box_head.layers.1.norms.2.running_mean: torch.float32
        64, box_head.layers.1.norms.2.running_var: torch.float32 64, box_head.layers.1.norms.2.num_batches_tracked: torch.int64,
      box_head.layers.1.norms.3.weight: torch.float32 64, box_head.layers.1.norms.3.bias: torch.float32 64, box_head.layers.1.norms.3.running_mean: torch.float32
        64, box_head.layers.1.norms.3.running_var: torch.float32 64, box_head.layers.1.norms.3.num_batches_tracked: torch.int64,
      box_head.layers.1.norms.4.weight: torch.float32 64, box_head.layers.1.norms.4.bias: torch.float32 64, box_head.layers.1.norms.4.running_mean: torch.float32
        64, box_head.layers.1.norms.4.running_var: torch.float32 64, box_head.layers.1.norms.4.num_batches_tracked: torch.int64,
      box_head.layers.2.depthwise.weight: torch.float32 64 1 3 3, box_head.layers.2.pointwise.weight: torch.float32
        64 64 1 1, box_head.layers.2.pointwise.bias: torch.float32 64, box_head.layers.2.norms.0.weight: torch.float32
        64, box_head.layers.2.norms.0.bias: torch.float32 64, box_head.layers.2.norms.0.running_mean: torch.float32
        64, box_head.layers.2.norms.0.running_var: torch.float32 64, box_head.layers.2.norms.0.num_batches_tracked: torch.int64,
      box_head.layers.2.norms.1.weight: torch.float32 64, box_head.layers.2.norms.1.bias: torch.float32 64, box_head.layers.2.norms.1.running_mean: torch.float32
        64, box_head.layers.2.norms.1.running_var: torch.float32 64, box_head.layers.2.norms.1.num_batches_tracked: torch.int64,
      box_head.layers.2.norms.2.weight: torch.float32 64, box_head.layers.2.norms.2.bias: torch.float32 64, box_head.layers.2.norms.2.running_mean: torch.float32
        64, box_head.layers.2.norms.2.running_var: torch.float32 64, box_head.layers.2.norms.2.num_batches_tracked: torch.int64,
      box_head.layers.2.norms.3.weight: torch.float32 64, box_head.layers.2.norms.3.bias: torch.float32 64, box_head.layers.2.norms.3.running_mean: torch.float32
        64, box_head.layers.2.norms.3.running_var: torch.float32 64, box_head.layers.2.norms.3.num_batches_tracked: torch.int64,
      box_head.layers.2.norms.4.weight: torch.float32 64, box_head.layers.2.norms.4.bias: torch.float32 64, box_head.layers.2.norms.4.running_mean: torch.float32
        64, box_head.layers.2.norms.4.running_var: torch.float32 64, box_head.layers.2.norms.4.num_batches_tracked: torch.int64,
      box_head.depthwise.weight: torch.float32 64 1 3 3, box_head.predict.weight: torch.float32 36 64 1 1, box_head.predict.bias: torch.float32
        36}
    step: 2
    settings: &id003
      data: FOLDER/pets
      data_path: FOLDER/datasets
      exif: auto
      ignore_difficult: false
      cache: auto
      model: d0
      compound_coef: 0
      backbone: test_efficientnet
      image_size: [64, 64]
      tile: 0
      pretrained: none
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      anchor_scale: 4.0
      anchors_scales: [1.0, 1.2599210498948732, 1.5874010519681994]
      anchors_ratios:
      - [1.0, 1.0]
      - [1.4, 0.7]
      - [0.7, 1.4]
      max_detections: 100
      nms_threshold: 0.6
      recipe: default
      num_epochs: 300
      batch_size: 2
      optim: adamw
      lr: 0.004
      backbone_lr_factor: 0.25
      weight_decay: 0.05
      warmup_epochs: 15.0
      ema_decay: 0.98485
      clip_norm: 10.0
      head_only: false
      freeze_bn: false
      share_class_weights: true
      anchors_per_box: 24
      progressive_freezing: false
      seed: 0
      val_interval: 1
      es_patience: 0
      es_min_delta: 0.0
      augment: ramp
      flip: 0.5
      vertical_flip: 0.0
      mosaic: 0.0
      object_crop: 0.8
      device: cpu
      precision: auto
      accumulate: 1
      low_memory: false
      compile: false
      saved_path: FOLDER/logs
      save_time: 120.0
      debug: false
    training: null
    splits: &id017
      trained: eJzb5i507sSxSgPefVel7OWYTOaJiVptg4rN7ruUiy62/f2dZpgYAPSEGCY=
      validated: eJzb5i507sSxSgPefVel7OWYTOaJiVptg4rN7ruUiy62/f2dZpgYAPSEGCY=
      pseudo_labeled: eJwDAAAAAAE=
      held_out: []
      keeps_old_rules: false
      saved_at: null
    provenance: {dataset: pets, AP: 0.011275486012328117, AP50: 0.05185185185185185, caveat: 'It is measured on
        the training images, so expect less on new images. It is the best score on only 3 labeled images, so it
        may be too high by chance.', date: '2027-01-01T02:43:04+00:00', version: 0.2.0}
  last.pth:
    format_version: 3
    spec: *id001
    model: *id002
    step: 3
    settings: *id003
    training:
      origin: none
      data: {train: 6b50e9dd31b6dbdf76bad4dc7d23e173, val: 9b82fe89815bfdd45fcb8ba3afaee7b2}
      images: 3
      name: run
      asked:
        data: FOLDER/pets
        batch_size: 2
        val_interval: 1
        backbone: test_efficientnet
        pretrained: none
        image_size: [64, 64]
        device: cpu
      in_file: {}
      state:
        step: 3
        epoch: 1
        images_used: 2
        stage_start: 0
        seconds: 0.18271604599976854
        best_ap: 0.011275486012328117
        best_epoch: 1
        ap_to_beat: 0.011275486012328117
        validations_without_gain: 0
        score_threshold: 0.010019587818533182
        skipped_steps: 0
        skipped_in_a_row: 0
        tally: {steps: 1, loss: 2.457124437604632, images: 2, seconds: 0.03659999999945285, boxes: 2, unmatched: 0}
        history:
        - {epoch: 1, step: 2, train_loss: 2.700709908154546, val_loss: 2.824617385864258, AP: 0.011275486012328117,
          AP50: 0.05185185185185185, precision: 0.06666666666666667, recall: 0.3333333333333333, images_per_second: 20.531625937876242,
          seconds: 0.1461160460003157, skipped_steps: 0}
        hints_given: []
        score_caveat: It is measured on the training images, so expect less on new images. It is the best score
          on only 3 labeled images, so it may be too high by chance.
        budget: {seconds_used: 0.0, progress: 0.0, planned_epochs: null, validation_seconds: null}
        class_thresholds: !!python/tuple [null, null, null]
      stepper:
        weights: *id002
        optimiser:
          0: {step: torch.float32, exp_avg: torch.float32 24 3 3 3, exp_avg_sq: torch.float32 24 3 3 3}
          1: {step: torch.float32, exp_avg: torch.float32 16 24 3 3, exp_avg_sq: torch.float32 16 24 3 3}
          2: {step: torch.float32, exp_avg: torch.float32 64 16 3 3, exp_avg_sq: torch.float32 64 16 3 3}
          3: {step: torch.float32, exp_avg: torch.float32 24 64 1 1, exp_avg_sq: torch.float32 24 64 1 1}
          4: {step: torch.float32, exp_avg: torch.float32 96 24 3 3, exp_avg_sq: torch.float32 96 24 3 3}
          5: {step: torch.float32, exp_avg: torch.float32 32 96 1 1, exp_avg_sq: torch.float32 32 96 1 1}
          6: {step: torch.float32, exp_avg: torch.float32 128 32 1 1, exp_avg_sq: torch.float32 128 32 1 1}
          7: {step: torch.float32, exp_avg: torch.float32 128 1 3 3, exp_avg_sq: torch.float32 128 1 3 3}
          8: {step: torch.float32, exp_avg: torch.float32 8 128 1 1, exp_avg_sq: torch.float32 8 128 1 1}
          9: {step: torch.float32, exp_avg: torch.float32 128 8 1 1, exp_avg_sq: torch.float32 128 8 1 1}
          10: {step: torch.float32, exp_avg: torch.float32 48 128 1 1, exp_avg_sq: torch.float32 48 128 1 1}
          11: {step: torch.float32, exp_avg: torch.float32 192 48 1 1, exp_avg_sq: torch.float32 192 48 1 1}
          12: {step: torch.float32, exp_avg: torch.float32 192 1 3 3, exp_avg_sq: torch.float32 192 1 3 3}
          13: {step: torch.float32, exp_avg: torch.float32 12 192 1 1, exp_avg_sq: torch.float32 12 192 1 1}
          14: {step: torch.float32, exp_avg: torch.float32 192 12 1 1, exp_avg_sq: torch.float32 192 12 1 1}
          15: {step: torch.float32, exp_avg: torch.float32 64 192 1 1, exp_avg_sq: torch.float32 64 192 1 1}
          16: &id004 {step: torch.float32, exp_avg: torch.float32 24, exp_avg_sq: torch.float32 24}
          17: *id004
          18: &id005 {step: torch.float32, exp_avg: torch.float32 16, exp_avg_sq: torch.float32 16}
          19: *id005
          20: &id006 {step: torch.float32, exp_avg: torch.float32 64, exp_avg_sq: torch.float32 64}
          21: *id006
          22: *id004
          23: *id004
          24: &id007 {step: torch.float32, exp_avg: torch.float32 96, exp_avg_sq: torch.float32 96}
          25: *id007
          26: &id008 {step: torch.float32, exp_avg: torch.float32 32, exp_avg_sq: torch.float32 32}
          27: *id008
          28: &id009 {step: torch.float32, exp_avg: torch.float32 128, exp_avg_sq: torch.float32 128}
          29: *id009
          30: *id009
          31: *id009
          32: {step: torch.float32, exp_avg: torch.float32 8, exp_avg_sq: torch.float32 8}
          33: *id009
          34: &id010 {step: torch.float32, exp_avg: torch.float32 48, exp_avg_sq: torch.float32 48}
          35: *id010
          36: &id011 {step: torch.float32, exp_avg: torch.float32 192, exp_avg_sq: torch.float32 192}
          37: *id011
          38: *id011
          39: *id011
          40: {step: torch.float32, exp_avg: torch.float32 12, exp_avg_sq: torch.float32 12}
          41: *id011
          42: *id006
          43: *id006
          44: {step: torch.float32, exp_avg: torch.float32 64 32 1 1, exp_avg_sq: torch.float32 64 32 1 1}
          45: &id012 {step: torch.float32, exp_avg: torch.float32 64 48 1 1, exp_avg_sq: torch.float32 64 48 1 1}
          46: &id013 {step: torch.float32, exp_avg: torch.float32 64 64 1 1, exp_avg_sq: torch.float32 64 64 1 1}
          47: *id012
          48: *id013
          49: *id013
          50: &id014 {step: torch.float32, exp_avg: torch.float32 64 1 3 3, exp_avg_sq: torch.float32 64 1 3 3}
          51: *id013
          52: *id014
          53: *id013
          54: *id014
          55: *id013
          56: *id014
          57: *id013
          58: *id014
          59: *id013
          60: *id014
          61: *id013
          62: *id014
          63: *id013
          64: *id014
          65: *id013
          66: *id014
          67: *id013
          68: *id014
          69: *id013
          70: *id014
          71: *id013
          72: *id014
          73: *id013
          74: *id014
          75: *id013
          76: *id014
          77: *id013
          78: *id014
          79: *id013
          80: *id014
          81: *id013
          82: *id014
          83: *id013
          84: *id014
          85: *id013
          86: *id014
          87: *id013
          88: *id014
          89: *id013
          90: *id014
          91: *id013
          92: *id014
          93: *id013
          94: *id014
          95: *id013
          96: *id014
          97: *id013
          98: *id014
          99: *id013
          100: *id014
          101: *id013
          102: *id014
          103: *id013
          104: *id014
          105: *id014
          106: *id013
          107: *id014
          108: *id013
          109: *id014
          110: *id013
          111: *id014
          112: {step: torch.float32, exp_avg: torch.float32 36 64 1 1, exp_avg_sq: torch.float32 36 64 1 1}
          113: *id006
          114: *id006
          115: *id006
          116: *id006
          117: *id006
          118: *id006
          119: *id006
          120: *id006
          121: *id006
          122: *id006
          123: *id006
          124: *id006
          125: *id006
          126: *id006
          127: *id006
          128: *id006
          129: *id006
          130: *id006
          131: &id015 {step: torch.float32, exp_avg: torch.float32 2, exp_avg_sq: torch.float32 2}
          132: *id006
          133: *id006
          134: *id006
          135: *id015
          136: *id006
          137: *id006
          138: *id006
          139: *id015
          140: *id006
          141: *id006
          142: *id006
          143: *id015
          144: *id006
          145: *id006
          146: *id006
          147: &id016 {step: torch.float32, exp_avg: torch.float32 3, exp_avg_sq: torch.float32 3}
          148: *id006
          149: *id006
          150: *id006
          151: *id016
          152: *id006
          153: *id006
          154: *id006
          155: *id016
          156: *id006
          157: *id006
          158: *id006
          159: *id015
          160: *id006
          161: *id006
          162: *id006
          163: *id015
          164: *id006
          165: *id006
          166: *id006
          167: *id015
          168: *id006
          169: *id006
          170: *id006
          171: *id015
          172: *id006
          173: *id006
          174: *id006
          175: *id015
          176: *id006
          177: *id006
          178: *id006
          179: *id016
          180: *id006
          181: *id006
          182: *id006
          183: *id016
          184: *id006
          185: *id006
          186: *id006
          187: *id016
          188: *id006
          189: *id006
          190: *id006
          191: *id015
          192: *id006
          193: *id006
          194: *id006
          195: *id015
          196: *id006
          197: *id006
          198: *id006
          199: *id015
          200: *id006
          201: *id006
          202: *id006
          203: *id015
          204: *id006
          205: *id006
          206: *id006
          207: *id015
          208: *id006
          209: *id006
          210: *id006
          211: *id016
          212: *id006
          213: *id006
          214: *id006
          215: *id016
          216: *id006
          217: *id006
          218: *id006
          219: *id016
          220: *id006
          221: *id006
          222: *id006
          223: *id015
          224: *id006
          225: *id006
          226: *id006
          227: *id006
          228: *id006
          229: *id006
          230: *id006
          231: *id006
          232: *id006
          233: *id006
          234: *id006
          235: *id006
          236: *id006
          237: *id006
          238: *id006
          239: *id006
          240: *id006
          241: *id006
          242: *id006
          243: *id006
          244: *id006
          245: *id006
          246: *id006
          247: *id006
          248: *id006
          249: *id006
          250: *id006
          251: *id006
          252: *id006
          253: *id006
          254: *id006
          255: *id006
          256: *id006
          257: *id006
          258: *id006
          259: *id006
          260: *id006
          261: *id006
          262: *id006
          263: *id006
          264: *id006
          265: *id006
          266: *id006
          267: *id006
          268: *id006
          269: *id006
          270: *id006
          271: *id006
          272: *id006
          273: *id006
          274: *id006
          275: *id006
          276: *id006
          277: *id006
          278: *id006
          279: *id006
          280: *id006
          281: *id006
          282: *id006
          283: *id006
          284: *id006
          285: *id006
          286: *id006
          287: *id006
          288: *id006
          289: *id006
          290: *id006
          291: *id006
          292: *id006
          293: {step: torch.float32, exp_avg: torch.float32 36, exp_avg_sq: torch.float32 36}
          294: {step: torch.float32, exp_avg: torch.float32 27 64 1 1, exp_avg_sq: torch.float32 27 64 1 1}
          295: {step: torch.float32, exp_avg: torch.float32 27, exp_avg_sq: torch.float32 27}
          296: {step: torch.float32, exp_avg: torch.float32 1 3 64, exp_avg_sq: torch.float32 1 3 64}
          297: {step: torch.float32, exp_avg: torch.float32 9 1 64, exp_avg_sq: torch.float32 9 1 64}
          298: {step: torch.float32, exp_avg: torch.float32 1 3 1, exp_avg_sq: torch.float32 1 3 1}
          299: {step: torch.float32, exp_avg: torch.float32 9 1 1, exp_avg_sq: torch.float32 9 1 1}
        scaler: {enabled: false, scale: 1.0, clean_steps: 0}
        average_updates: 3
        random: {cpu: torch.uint8 5056}
      ignore_rules: {regions: true, whole_classes: false}
      board:
        run: cda3f495
        lengths: {events.out.tfevents.1798771383.host.0000.cda3f495: 213, events.out.tfevents.1798771383.host.0001.cda3f495: 213,
          events.out.tfevents.1798771384.host.0002.cda3f495: 562475}
      epochs_done: 1.6666666666666665
    splits: *id017
    provenance: {dataset: pets, AP: null, AP50: null, caveat: null, date: '2027-01-01T02:43:04+00:00', version: 0.2.0}
validation: [1, 2, 3]
