"""Object proposers and vision-language backbones."""
