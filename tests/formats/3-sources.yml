# Written by listings.py. Do not edit.
detections:
- [0.2365, 5.98177, 63.18975, 48.0, 0.58571, 2.0]
- [0.01081, 5.25665, 39.42896, 34.21107, 0.57833, 2.0]
- [26.38543, 23.81782, 62.13142, 48.0, 0.57698, 1.0]
texts:
  config.yaml: |
    data: [FOLDER/day, FOLDER/night]
    data_path: FOLDER/datasets
    class_map: {hen: bird}
    exif: auto
    ignore_difficult: false
    cache: auto
    compound_coef: 0
    backbone: test_efficientnet
    image_size: [64, 64]
    tile: 64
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
    num_epochs: 4
    batch_size: 8
    optim: adamw
    backbone_lr_factor: 0.25
    weight_decay: 0.05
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
    scale_jitter: [0.7, 1.4]
    color_jitter: 0.0
    mosaic: 0.0
    object_crop: 0.8
    rotation: 0.0
    mixup: 0.0
    device: cpu
    precision: auto
    accumulate: 1
    low_memory: false
    compile: false
    saved_path: FOLDER/logs
    save_time: 120.0
    time_budget: 36000.0
    debug: false
  metrics.jsonl: |
    {"epoch": 1, "step": 4, "train_loss": 2.8656458150756814, "val_loss": 2.8804099559783936, "AP": 0.0018078695498050339, "AP50": 0.00903934774902517, "precision": 0.0078125, "recall": 0.25, "images_per_second": 128.25297900133813, "seconds": 0.24950687499949709, "skipped_steps": 0}
export: {compound_coef: '0', model: '"d0"', backbone: '"test_efficientnet"', image_size: '[64, 64]', classes: '["cat",
    "dog", "bird"]', category_ids: '[0, 1, 2]', anchors: '{"scale": 4.0, "scales": [1.0, 1.2599210498948732, 1.5874010519681994],
    "ratios": [[1.0, 1.0], [1.4, 0.7], [0.7, 1.4]]}', mean: '[0.485, 0.456, 0.406]', std: '[0.229, 0.224, 0.225]',
  zero_pool_padding: 'false', white_level: '7514', dark_level: '6982', max_detections: '100', nms_threshold: '0.6',
  box_voting: 'true', agnostic_nms: 'true', tile: '64', score_threshold: '0.010000981390476227', class_thresholds: '[null,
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
      classes: !!python/tuple [cat, dog, bird]
      category_ids: !!python/tuple [0, 1, 2]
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
      white_level: 7514
      dark_level: 6982
      max_detections: 100
      nms_threshold: 0.6
      box_voting: true
      agnostic_nms: true
      tile: 64
      score_threshold: 0.010000981390476227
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
    step: 4
    settings: &id003
      data: [FOLDER/day, FOLDER/night]
      data_path: FOLDER/datasets
      class_map: &id004 {hen: bird}
      exif: auto
      ignore_difficult: false
      cache: auto
      model: d0
      compound_coef: 0
      backbone: test_efficientnet
      image_size: [64, 64]
      tile: 64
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
      num_epochs: 4
      batch_size: 8
      optim: adamw
      backbone_lr_factor: 0.25
      weight_decay: 0.05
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
      scale_jitter: [0.7, 1.4]
      color_jitter: 0.0
      mosaic: 0.0
      object_crop: 0.8
      rotation: 0.0
      mixup: 0.0
      device: cpu
      precision: auto
      accumulate: 1
      low_memory: false
      compile: false
      saved_path: FOLDER/logs
      save_time: 120.0
      time_budget: 36000.0
      debug: false
    training: null
    splits: &id018
      trained: eJwBQAG//mWDdfL/7LwO0Yf2hAEAZw/SzlXjJ4QN1BzMhRYy9d6HBNHgR3MsnVPR4b4T6oDTGKTF2fAj6EvMEmxDfdTXiL6ecXInyEObgygOziSUNcvML9eXjnsmbigelNBpGTjbnToSNKyPerxk2fWnLAdQvW42m8IjyK7fIN8Coat9/dw8iKTXHncD4/aYC5BjfPRvfbHAVUG6LAwQR2unA/1UqK5huoKBVL6dWV5znPQNPR2NjcZ4xToJnwkFATFl/eb4akVRiPh5hdLdcLaM/WLL9nb6y0CNQGuyC6iu/0W9I+CvUBQgeb0BtPcCSCuS7IQ0X57mzrJrFgOSR7fx83uRWokl3CNY++B1jzkQFKxyEpIaVEOywZCEWObOWRAgFCPKrSwcC2dZKyDmzBd9uDNsYWLlbqbm5CKVbRs/0uS7FArPg8eefA==
      validated: eJwBUACv/6gEmJJjMx4xbPtH+hRHLeRenIgZcMWoicOtd1uRYLoZe+dwHhetsaNPNc0fr9URimvW/x0XqCLGGAr6BHFkDYP8W/KNKzGzgDJc03OgUgKl1RgkyQ==
      pseudo_labeled: eJwDAAAAAAE=
      held_out:
      - [5b13cc3482a4358a6068b46d45f5cbec, eJxjYAACRkYgAQAAEwAD]
      - [60c38e6795103ddeeff842bb2d335a7c, eJxjYAABRiAEAAAQAAM=]
      keeps_old_rules: false
      saved_at: null
    provenance: {dataset: day + night, AP: 0.0018078695498050339, AP50: 0.00903934774902517, caveat: 'It is the
        best score on only 4 labeled images, so it may be too high by chance.', date: '2027-01-01T02:43:12+00:00',
      version: 0.2.0}
  last.pth:
    format_version: 3
    spec: *id001
    model: *id002
    step: 5
    settings: *id003
    training:
      origin: none
      data: {train: 9542ea59c449ddd29cf59dc8a4608f10, val: 919d0604b0737f38b3cad026d5d6e02c}
      images: 32
      name: run
      asked:
        data: [FOLDER/day, FOLDER/night]
        val_interval: 1
        backbone: test_efficientnet
        pretrained: none
        image_size: [64, 64]
        device: cpu
        class_map: *id004
        tile: 64
        time_budget: 36000.0
        num_epochs: 4
        batch_size: 8
      in_file: {}
      state:
        step: 5
        epoch: 1
        images_used: 8
        stage_start: 0
        seconds: 0.30280347499956406
        best_ap: 0.0018078695498050339
        best_epoch: 1
        ap_to_beat: 0.0018078695498050339
        validations_without_gain: 0
        score_threshold: 0.010000981390476227
        skipped_steps: 0
        skipped_in_a_row: 0
        tally: {steps: 1, loss: 2.4915593596937744, images: 8, seconds: 0.053296600000066974, boxes: 8, unmatched: 0}
        history:
        - {epoch: 1, step: 4, train_loss: 2.8656458150756814, val_loss: 2.8804099559783936, AP: 0.0018078695498050339,
          AP50: 0.00903934774902517, precision: 0.0078125, recall: 0.25, images_per_second: 128.25297900133813,
          seconds: 0.24950687499949709, skipped_steps: 0}
        hints_given: []
        score_caveat: It is the best score on only 4 labeled images, so it may be too high by chance.
        budget: {seconds_used: 0.915123462677002, progress: 0.0, planned_epochs: null, validation_seconds: 0.31262826999954996}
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
          16: &id005 {step: torch.float32, exp_avg: torch.float32 24, exp_avg_sq: torch.float32 24}
          17: *id005
          18: &id006 {step: torch.float32, exp_avg: torch.float32 16, exp_avg_sq: torch.float32 16}
          19: *id006
          20: &id007 {step: torch.float32, exp_avg: torch.float32 64, exp_avg_sq: torch.float32 64}
          21: *id007
          22: *id005
          23: *id005
          24: &id008 {step: torch.float32, exp_avg: torch.float32 96, exp_avg_sq: torch.float32 96}
          25: *id008
          26: &id009 {step: torch.float32, exp_avg: torch.float32 32, exp_avg_sq: torch.float32 32}
          27: *id009
          28: &id010 {step: torch.float32, exp_avg: torch.float32 128, exp_avg_sq: torch.float32 128}
          29: *id010
          30: *id010
          31: *id010
          32: {step: torch.float32, exp_avg: torch.float32 8, exp_avg_sq: torch.float32 8}
          33: *id010
          34: &id011 {step: torch.float32, exp_avg: torch.float32 48, exp_avg_sq: torch.float32 48}
          35: *id011
          36: &id012 {step: torch.float32, exp_avg: torch.float32 192, exp_avg_sq: torch.float32 192}
          37: *id012
          38: *id012
          39: *id012
          40: {step: torch.float32, exp_avg: torch.float32 12, exp_avg_sq: torch.float32 12}
          41: *id012
          42: *id007
          43: *id007
          44: {step: torch.float32, exp_avg: torch.float32 64 32 1 1, exp_avg_sq: torch.float32 64 32 1 1}
          45: &id013 {step: torch.float32, exp_avg: torch.float32 64 48 1 1, exp_avg_sq: torch.float32 64 48 1 1}
          46: &id014 {step: torch.float32, exp_avg: torch.float32 64 64 1 1, exp_avg_sq: torch.float32 64 64 1 1}
          47: *id013
          48: *id014
          49: *id014
          50: &id015 {step: torch.float32, exp_avg: torch.float32 64 1 3 3, exp_avg_sq: torch.float32 64 1 3 3}
          51: *id014
          52: *id015
          53: *id014
          54: *id015
          55: *id014
          56: *id015
          57: *id014
          58: *id015
          59: *id014
          60: *id015
          61: *id014
          62: *id015
          63: *id014
          64: *id015
          65: *id014
          66: *id015
          67: *id014
          68: *id015
          69: *id014
          70: *id015
          71: *id014
          72: *id015
          73: *id014
          74: *id015
          75: *id014
          76: *id015
          77: *id014
          78: *id015
          79: *id014
          80: *id015
          81: *id014
          82: *id015
          83: *id014
          84: *id015
          85: *id014
          86: *id015
          87: *id014
          88: *id015
          89: *id014
          90: *id015
          91: *id014
          92: *id015
          93: *id014
          94: *id015
          95: *id014
          96: *id015
          97: *id014
          98: *id015
          99: *id014
          100: *id015
          101: *id014
          102: *id015
          103: *id014
          104: *id015
          105: *id015
          106: *id014
          107: *id015
          108: *id014
          109: *id015
          110: *id014
          111: *id015
          112: {step: torch.float32, exp_avg: torch.float32 36 64 1 1, exp_avg_sq: torch.float32 36 64 1 1}
          113: *id007
          114: *id007
          115: *id007
          116: *id007
          117: *id007
          118: *id007
          119: *id007
          120: *id007
          121: *id007
          122: *id007
          123: *id007
          124: *id007
          125: *id007
          126: *id007
          127: *id007
          128: *id007
          129: *id007
          130: *id007
          131: &id016 {step: torch.float32, exp_avg: torch.float32 2, exp_avg_sq: torch.float32 2}
          132: *id007
          133: *id007
          134: *id007
          135: *id016
          136: *id007
          137: *id007
          138: *id007
          139: *id016
          140: *id007
          141: *id007
          142: *id007
          143: *id016
          144: *id007
          145: *id007
          146: *id007
          147: &id017 {step: torch.float32, exp_avg: torch.float32 3, exp_avg_sq: torch.float32 3}
          148: *id007
          149: *id007
          150: *id007
          151: *id017
          152: *id007
          153: *id007
          154: *id007
          155: *id017
          156: *id007
          157: *id007
          158: *id007
          159: *id016
          160: *id007
          161: *id007
          162: *id007
          163: *id016
          164: *id007
          165: *id007
          166: *id007
          167: *id016
          168: *id007
          169: *id007
          170: *id007
          171: *id016
          172: *id007
          173: *id007
          174: *id007
          175: *id016
          176: *id007
          177: *id007
          178: *id007
          179: *id017
          180: *id007
          181: *id007
          182: *id007
          183: *id017
          184: *id007
          185: *id007
          186: *id007
          187: *id017
          188: *id007
          189: *id007
          190: *id007
          191: *id016
          192: *id007
          193: *id007
          194: *id007
          195: *id016
          196: *id007
          197: *id007
          198: *id007
          199: *id016
          200: *id007
          201: *id007
          202: *id007
          203: *id016
          204: *id007
          205: *id007
          206: *id007
          207: *id016
          208: *id007
          209: *id007
          210: *id007
          211: *id017
          212: *id007
          213: *id007
          214: *id007
          215: *id017
          216: *id007
          217: *id007
          218: *id007
          219: *id017
          220: *id007
          221: *id007
          222: *id007
          223: *id016
          224: *id007
          225: *id007
          226: *id007
          227: *id007
          228: *id007
          229: *id007
          230: *id007
          231: *id007
          232: *id007
          233: *id007
          234: *id007
          235: *id007
          236: *id007
          237: *id007
          238: *id007
          239: *id007
          240: *id007
          241: *id007
          242: *id007
          243: *id007
          244: *id007
          245: *id007
          246: *id007
          247: *id007
          248: *id007
          249: *id007
          250: *id007
          251: *id007
          252: *id007
          253: *id007
          254: *id007
          255: *id007
          256: *id007
          257: *id007
          258: *id007
          259: *id007
          260: *id007
          261: *id007
          262: *id007
          263: *id007
          264: *id007
          265: *id007
          266: *id007
          267: *id007
          268: *id007
          269: *id007
          270: *id007
          271: *id007
          272: *id007
          273: *id007
          274: *id007
          275: *id007
          276: *id007
          277: *id007
          278: *id007
          279: *id007
          280: *id007
          281: *id007
          282: *id007
          283: *id007
          284: *id007
          285: *id007
          286: *id007
          287: *id007
          288: *id007
          289: *id007
          290: *id007
          291: *id007
          292: *id007
          293: {step: torch.float32, exp_avg: torch.float32 36, exp_avg_sq: torch.float32 36}
          294: {step: torch.float32, exp_avg: torch.float32 27 64 1 1, exp_avg_sq: torch.float32 27 64 1 1}
          295: {step: torch.float32, exp_avg: torch.float32 27, exp_avg_sq: torch.float32 27}
          296: {step: torch.float32, exp_avg: torch.float32 1 3 64, exp_avg_sq: torch.float32 1 3 64}
          297: {step: torch.float32, exp_avg: torch.float32 9 1 64, exp_avg_sq: torch.float32 9 1 64}
          298: {step: torch.float32, exp_avg: torch.float32 1 3 1, exp_avg_sq: torch.float32 1 3 1}
          299: {step: torch.float32, exp_avg: torch.float32 9 1 1, exp_avg_sq: torch.float32 9 1 1}
        scaler: {enabled: false, scale: 1.0, clean_steps: 0}
        average_updates: 5
        random: {cpu: torch.uint8 5056}
      ignore_rules: {regions: true, whole_classes: false}
      board:
        run: 95b6c01f
        lengths: {events.out.tfevents.1798771390.host.0000.95b6c01f: 213, events.out.tfevents.1798771390.host.0001.95b6c01f: 213,
          events.out.tfevents.1798771391.host.0002.95b6c01f: 213, events.out.tfevents.1798771392.host.0003.95b6c01f: 213,
          events.out.tfevents.1798771392.host.0004.95b6c01f: 780213}
      epochs_done: 1.25
    splits: *id018
    provenance: {dataset: day + night, AP: null, AP50: null, caveat: null, date: '2027-01-01T02:43:13+00:00', version: 0.2.0}
validation: ['day:5', 'day:6', 'night:6', 'night:8']
