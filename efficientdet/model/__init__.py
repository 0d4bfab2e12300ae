"""The network, its anchors, its losses and its postprocessing.

In the shapes of this package, N is the batch size, A the number of anchors, K the number of classes, M the padded
number of ground-truth boxes per image, and L the number of pyramid levels. Boxes are xyxy in input pixels.
"""
