/* The variables of the environment that are on or off. */
#include "base/base.h"

bool lc_switch(const char *name, bool usually) {
    const char *text = lc_setting(name);
    if (text && strcmp(text, "0") && strcmp(text, "1")) lc_stop("%s is '%s'; set it to 1 or 0", name, text);
    return text ? text[0] == '1' : usually;
}
