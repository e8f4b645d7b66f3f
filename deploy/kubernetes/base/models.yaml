# Whatever publishes models mounts this too, and copies their files in.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gausscore-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
