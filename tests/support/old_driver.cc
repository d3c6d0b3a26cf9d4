// Stands in for the libcuda.so.1 of a driver that is too old for any build.

extern "C" int cuDriverGetVersion(int* version) {
  *version = 12040;
  return 0;
}
