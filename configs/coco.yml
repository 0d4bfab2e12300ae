# COCO 2017 with the paper's recipe, from an ImageNet backbone:   efficientdet train -p coco -c 0
# The dataset is datasets/coco/, with train2017/, val2017/ and annotations/instances_{train,val}2017.json.
project_name: coco
train_set: train2017
val_set: val2017

# Focal loss and Huber loss, the published anchors, SGD with one warmup epoch and cosine decay, horizontal flips, and
# scale jitter from 0.1 to 2. The learning rate scales with the batch size: 0.08 per 64 images.
recipe: paper
pretrained: imagenet
num_epochs: 300
batch_size: 64 # over all devices; if memory runs out, add --accumulate N for gradient accumulation
sync_bn: true
num_gpus: 8 # or as many as the machine has

max_detections: 100 # as in the COCO evaluation protocol
val_interval: 5
save_time: 10m
