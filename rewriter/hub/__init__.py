"""Models on the Hugging Face hub: which files a name stands for, their headers, and their download."""
