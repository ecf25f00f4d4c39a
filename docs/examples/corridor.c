/* Walk to the door of a corridor. Each step costs 1, and arriving pays 10. The best score is 6. */
#include <stdio.h>

int main(void) {
  char line[256];
  int seed, action, place = 0, door = 0, steps = 0;
  setvbuf(stdout, NULL, _IOLBF, 0); /* Each line must be flushed. */
  puts("{\"observation_space\": {\"type\": \"box\", \"low\": [-8, -4], \"high\": [8, 4]}, "
       "\"action_space\": {\"type\": \"discrete\", \"n\": 2}}");
  while (fgets(line, sizeof line, stdin)) {
    int reward = 0;
    if (sscanf(line, "{\"reset\": %d", &seed) == 1) {
      place = steps = 0;
      door = seed % 2 ? 4 : -4;
    } else if (sscanf(line, "{\"action\": %d", &action) == 1) {
      place += action ? place < 8 : -(place > -8);
      steps += 1;
      reward = place == door ? 9 : -1;
    }
    printf("{\"observation\": [%d, %d], \"reward\": %d, \"terminated\": %s, \"truncated\": %s}\n",
           place, door, reward, place == door ? "true" : "false", steps >= 20 ? "true" : "false");
  }
  return 0;
}
