"""The detectron2 loop and its hooks. It needs a torch process group, and nothing of Ray."""
