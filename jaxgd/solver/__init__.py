"""The engine: start, advance and finish, for one run or a tile of them."""
