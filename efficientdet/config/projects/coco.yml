# COCO 2017 by the paper's recipe, from an ImageNet backbone:   efficientdet train -p coco -c 0
# The dataset is datasets/coco/, with train2017/, val2017/ and annotations/instances_{train,val}2017.json.
project_name: coco
train_set: train2017
val_set: val2017

# Focal and Huber losses, the published anchors, SGD with one warm-up epoch and then a cosine, flips and a zoom of
# 0.1 to 2. The learning rate follows the batch size: 0.08 for each 64 images.
recipe: paper
pretrained: imagenet
num_epochs: 300
batch_size: 64 # over all devices; if that does not fit, add --accumulate N
sync_bn: true
num_gpus: 8 # or as many as the machine has

max_detections: 100 # as COCO's protocol has it
val_interval: 5
save_time: 10m
