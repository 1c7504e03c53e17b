"""Learns which of four numbers is the largest, and saves the model. Fails unless the saved model has learnt it."""

import sys

import kiln
import numpy as np

values = np.random.default_rng(1).standard_normal((256, 4), dtype=np.float32)
inputs, labels = kiln.tensor(values), kiln.tensor(values.argmax(-1))

kiln.manual_seed(1)
model = kiln.nn.Linear(4, 4)
optimizer = kiln.optim.AdamW(model.parameters(), lr=0.1)
for _ in range(100):
    loss = kiln.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
kiln.io.save("model.safetensors", model.state_dict())

loaded = kiln.nn.Linear(4, 4)
loaded.load_state_dict(kiln.io.load("model.safetensors"))
accuracy = np.mean(loaded(inputs).detach().numpy().argmax(-1) == values.argmax(-1))
print(f"accuracy {accuracy}")
sys.exit(0 if accuracy > 0.9 else 1)
