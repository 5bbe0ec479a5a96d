"""One file per family of models; `jaxinfer.models.registry` lists them."""
