"""Facts about machines: CPU features, known devices, default layouts and kernel costs."""
