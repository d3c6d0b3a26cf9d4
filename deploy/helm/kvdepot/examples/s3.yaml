# The cluster tier in an S3 bucket, with the credentials of a service account.
helper:
  command: [kvdepot-s3, --bucket, my-kv-cache]
  container:
    resources:
      limits: { memory: 2Gi }
serviceAccountName: kvdepot
settings:
  cluster:
    timeout: 5s
