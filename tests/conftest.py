import torch

# Tests run side by side, and spinning threads would slow them all.
torch.set_num_threads(1)
