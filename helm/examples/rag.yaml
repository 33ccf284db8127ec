# A chat model on a GPU, an embedder on a CPU, and a reranker that has a pod only while it is used.
model: meta-llama/Llama-3.1-8B-Instruct

models:
  - model: intfloat/e5-small-v2
    device: cpu
    worker: {cpus: 4, memory: 4Gi}
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    device: cpu
    autoscaling: {enabled: true, minReplicas: 0, maxReplicas: 2}
    worker: {cpus: 4, memory: 4Gi}

secrets:
  huggingFaceToken:
    name: hugging-face
