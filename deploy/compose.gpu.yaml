# Added to compose.yaml: the CUDA image, on one GPU.
services:
  gausscore:
    build: { target: cuda }
    image: gausscore:cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
