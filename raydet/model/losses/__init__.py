"""The training step of detectron2's own detectors, for a whole batch at once.

detectron2 matches, samples and logs image by image, and each of those makes the host wait for the GPU. The classes
here compute the same losses from padded targets. They add no weights and rename none.
"""
