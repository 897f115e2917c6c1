"""MolmoAct2's flow-matching action expert, over any transformer's keys and values."""
