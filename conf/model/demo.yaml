# A small depthwise-separable network for Fashion-MNIST.
path: ${demo_model:}
data: ${demo_samples:${.path}}
