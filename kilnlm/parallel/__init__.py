"""What training on several ranks needs beyond DDP. A run on one device uses none of it."""
