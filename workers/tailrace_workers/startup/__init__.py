"""From a configuration to a runner that is loaded, checked, sized and warm."""
