/* The least that polling can cost: block reads and decoding, with nothing stored or sent.
 * Usage: modbus_loop PORT DEVICES FLOATS. Prints each device's last float once a second. */

#include <errno.h>
#include <modbus/modbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FLOATS_PER_READ = MODBUS_MAX_READ_REGISTERS / 2 };

static void check(int result) {
  if (result == -1) {
    fprintf(stderr, "%s\n", modbus_strerror(errno));
    exit(1);
  }
}

static void poll_device(modbus_t *bus, float *values, int floats) {
  uint16_t registers[FLOATS_PER_READ * 2];
  for (int first = 0; first < floats; first += FLOATS_PER_READ) {
    int count = floats - first < FLOATS_PER_READ ? floats - first : FLOATS_PER_READ;
    check(modbus_read_registers(bus, first * 2, count * 2, registers));
    for (int n = 0; n < count; n++) {
      /* What modbus_get_float_abcd takes for ABCD differs between releases. */
      union { uint32_t bits; float value; } point = {
          (uint32_t)registers[n * 2] << 16 | registers[n * 2 + 1]};
      values[first + n] = point.value;
    }
  }
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  int devices = atoi(argv[2]), floats = atoi(argv[3]);
  float values[floats];
  modbus_t *bus = modbus_new_tcp("127.0.0.1", atoi(argv[1]));
  check(modbus_connect(bus));
  struct timespec next;
  clock_gettime(CLOCK_MONOTONIC, &next);
  for (;;) {
    for (int unit = 1; unit <= devices; unit++) {
      check(modbus_set_slave(bus, unit));
      poll_device(bus, values, floats);
      printf("%.2f\n", values[floats - 1]);
    }
    fflush(stdout);
    next.tv_sec++;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
  }
}
