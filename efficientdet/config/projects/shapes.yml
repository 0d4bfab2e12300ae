# The demo: synthetic shapes, trained from scratch with no download. The dataset is generated on first use.
project_name: shapes
pretrained: none
image_size: 192x160
batch_size: 8
num_epochs: 4
