# What `ray up cluster.yaml` serves. Change the model, and give each role as many workers as it has GPUs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hostname: 0.0.0.0       # so keys are needed; those not in deploy/secrets.env are generated on the head
port: 8000
device: auto            # on GPU machines write cuda, so that a broken driver is an error and not a slow server

context_servers:
  num_instances: 1
  resources: {context: 1}       # the machines that cluster.yaml gives this role
generation_servers:
  num_instances: 1
  resources: {generation: 1}
