"""What the planners that sample share: their arguments, and one member's view of them."""
