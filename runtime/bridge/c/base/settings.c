/* The variables of the environment that take one of a few values. */
#include "base/base.h"

bool lc_switch(const char *name, bool usually) {
    const char *text = lc_setting(name);
    if (text && strcmp(text, "0") && strcmp(text, "1")) lc_stop("%s is '%s'; set it to 1 or 0", name, text);
    return text ? text[0] == '1' : usually;
}

enum lc_mode lc_mode(const char *name, const char *other) {
    const char *text = lc_setting(name);
    if (!text || !strcmp(text, "auto")) return MODE_AUTO;
    if (strcmp(text, other) && strcmp(text, "off")) lc_stop("%s is '%s'; set it to auto, %s or off", name, text, other);
    return strcmp(text, other) ? MODE_OFF : MODE_OTHER;
}
